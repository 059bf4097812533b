"""Replicate the CAAT-EHR paper's study and print its tables as Markdown.

With no data option it runs PhysioNet 2012 (mortality and long stay) and paquid (dementia).
"""

import argparse
import time
from dataclasses import dataclass
from importlib.metadata import version

import pandas as pd
import tasks
from scoring import format_markdown_table
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from sklearn_caat import (
    CAATEmbedder,
    LSTMClassifier,
    SequenceAggregator,
    StepVectorizer,
    TARNNClassifier,
    datasets,
)
from sklearn_caat._persistence import write_atomically
from sklearn_caat.baselines import BEHRTClassifier, LSTMAutoencoder, OvOClassifier
from sklearn_caat.evaluation import compare, summarize

# The paper's protocol.
ICU_PRETRAIN_FRACTION = 0.7
DEMENTIA_PRETRAIN_FRACTION = 0.4
TEST_FRACTION = 0.3
PAPER_RUN_COUNT = 50
SIGNIFICANCE_LEVEL = 0.05

# The names in docs/paper.md. A system is named "<head> on <input>".
HEADS = ["TA-RNN", "LSTM", "Random forest", "SVM"]
DEFAULT_EMBEDDINGS = "embeddings"
PAPER_EMBEDDINGS = "`from_paper()` embeddings"
AUTOENCODER = "LSTM autoencoder"
RAW_INPUT = "raw input"
FULL_MODEL = f"LSTM on {DEFAULT_EMBEDDINGS}"
NO_CROSS_ATTENTION = "No cross-attention"
RECONSTRUCTION = "Reconstruction"
METRICS = {
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
}

# `--candidates n` uses the first n entries. The first is the head's default.
NETWORK_GRID = [{}, {"learning_rate": 1e-3}, {"dropout": 0.5}, {"weight_decay": 1.0}]
FOREST_GRID = [{}, {"min_samples_leaf": 20}, {"min_samples_leaf": 1}, {"max_features": 0.2}]
SVM_GRID = [{}, {"C": 0.3}, {"C": 3.0}, {"C": 0.1}]
BEHRT_GRID = [{}, {"learning_rate": 5e-4}, {"dropout": 0.3}, {"weight_decay": 0.1}]


@dataclass(frozen=True)
class TunablePipeline:
    """Pipeline steps that end in ``"head"``, and candidate hyperparameters for that step."""

    steps: list
    candidates: list[dict]

    def prepend_steps(self, steps):
        return TunablePipeline([*steps, *self.steps], self.candidates)

    def make_param_grid(self, candidate_count):
        return [
            {f"head__{name}": [value] for name, value in candidate.items()}
            for candidate in self.candidates[:candidate_count]
        ]


@dataclass(frozen=True)
class Claim:
    description: str
    comparisons: list[tuple[str, str]]  # (the system claimed to be better, its comparator)
    paper_result: str = ""


def pair_inputs(better_input, worse_input):
    return [(f"{head} on {better_input}", f"{head} on {worse_input}") for head in HEADS]


CLAIMS = [
    Claim(
        "The default embedder beats raw input",
        pair_inputs(DEFAULT_EMBEDDINGS, RAW_INPUT),
        "11 of 12",
    ),
    Claim(
        "The default embedder beats the LSTM autoencoder",
        pair_inputs(DEFAULT_EMBEDDINGS, AUTOENCODER),
    ),
    Claim("`from_paper()` beats raw input", pair_inputs(PAPER_EMBEDDINGS, RAW_INPUT), "11 of 12"),
    Claim("`from_paper()` beats the LSTM autoencoder", pair_inputs(PAPER_EMBEDDINGS, AUTOENCODER)),
    Claim("Cross-attention helps", [(FULL_MODEL, NO_CROSS_ATTENTION)], "3 of 3"),
    Claim("Forecasting helps", [(FULL_MODEL, RECONSTRUCTION)], "3 of 3"),
]


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--physionet", nargs="?", const="a", metavar="SETS", help="PhysioNet 2012: a (default), ab"
    )
    parser.add_argument(
        "--paquid", nargs="?", const="", metavar="CSV", help="default: in the data directory"
    )
    parser.add_argument("--mimic3", metavar="DIR", help="the raw MIMIC-III tables")
    parser.add_argument("--adnimerge", metavar="CSV")
    parser.add_argument("--splits", type=int, default=5, help="70/30 splits (default and paper: 5)")
    parser.add_argument("--runs", type=int, default=1, help="runs per split (default 1, paper 10)")
    parser.add_argument(
        "--candidates", type=int, default=1, choices=range(1, 5), help="per head; 1 is no tuning"
    )
    parser.add_argument("--max-epochs", type=int, help="for every network, to shorten a test run")
    parser.add_argument("--jobs", type=int, default=-1, help="processes (default: one per core)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", metavar="FILE", help="also write the Markdown to FILE")
    args = parser.parse_args(argv)
    if all(source is None for source in (args.physionet, args.paquid, args.mimic3, args.adnimerge)):
        args.physionet = "a"
        args.paquid = ""
    return args


def iter_datasets(args):
    """Yield ``(name, X, labels, pretrain_fraction)`` for each data set that ``args`` selects."""
    if args.physionet:
        X, labels = tasks.load_physionet2012_outcomes(list(args.physionet))
        yield "PhysioNet 2012", X, labels, ICU_PRETRAIN_FRACTION
    if args.paquid is not None:
        X, y = tasks.load_paquid(args.paquid)
        yield "paquid", X, y.to_frame(), DEMENTIA_PRETRAIN_FRACTION
    if args.mimic3:
        mimic = datasets.read_mimic3(args.mimic3)
        labels = mimic.outcomes[["mortality", "long_stay"]]
        yield "MIMIC-III", mimic.data, labels, ICU_PRETRAIN_FRACTION
    if args.adnimerge:
        adni = datasets.read_adnimerge(args.adnimerge)
        yield "ADNI", adni.data, adni.outcomes[["dementia"]], DEMENTIA_PRETRAIN_FRACTION


def make_embedder_steps(**parameters):
    return [("embed", CAATEmbedder(verbose=False, **parameters))]


def make_input_steps(X, epoch_parameters):
    """Return the pipeline steps that compute each input, by name."""
    embedding_width = len(CAATEmbedder(max_epochs=0).fit(X).get_feature_names_out())
    raw_steps = [("steps", StepVectorizer(step="auto"))]
    return {
        DEFAULT_EMBEDDINGS: make_embedder_steps(**epoch_parameters),
        PAPER_EMBEDDINGS: [("embed", CAATEmbedder.from_paper(verbose=False, **epoch_parameters))],
        AUTOENCODER: [*raw_steps, ("embed", LSTMAutoencoder(embedding_width, **epoch_parameters))],
        RAW_INPUT: raw_steps,
    }


def make_network_head(network_class, epoch_parameters):
    network = network_class(class_weight="balanced", **epoch_parameters)
    return TunablePipeline([("head", network)], NETWORK_GRID)


def make_heads(epoch_parameters):
    pooling_steps = [("pool", SequenceAggregator(("mean",))), ("scale", StandardScaler())]
    forest = RandomForestClassifier(200, min_samples_leaf=5, class_weight="balanced")
    svm = SVC(class_weight="balanced")
    return {
        "TA-RNN": make_network_head(TARNNClassifier, epoch_parameters),
        "LSTM": make_network_head(LSTMClassifier, epoch_parameters),
        "Random forest": TunablePipeline([*pooling_steps, ("head", forest)], FOREST_GRID),
        "SVM": TunablePipeline([*pooling_steps, ("head", svm)], SVM_GRID),
    }


def make_main_systems(X, epoch_parameters):
    """Return every head on every input, with the same hyperparameters, then OvO and BEHRT."""
    inputs = make_input_steps(X, epoch_parameters)
    systems = {
        f"{head_name} on {input_name}": head.prepend_steps(input_steps)
        for head_name, head in make_heads(epoch_parameters).items()
        for input_name, input_steps in inputs.items()
    }
    ovo_head = make_network_head(OvOClassifier, epoch_parameters)
    systems["OvO"] = ovo_head.prepend_steps(inputs[RAW_INPUT])
    behrt = BEHRTClassifier(class_weight="balanced", **epoch_parameters)
    if epoch_parameters:
        behrt.set_params(pretrain_epochs=epoch_parameters["max_epochs"])
    systems["BEHRT"] = TunablePipeline([("head", behrt)], BEHRT_GRID)
    return systems


def make_ablation_systems(X, epoch_parameters):
    """Return the LSTM head on each ablation of the default embedder."""
    ablations = {
        NO_CROSS_ATTENTION: {"cross_attention": False},
        RECONSTRUCTION: {"objective": "reconstruct"},
    }
    variables = X.describe()
    for modality in variables.loc[variables["count"] > 0, "modality"].unique():
        if modality != "static":
            ablations[f"Only {modality}"] = {"modalities": [modality]}
    head = make_network_head(LSTMClassifier, epoch_parameters)
    return {
        name: head.prepend_steps(make_embedder_steps(**epoch_parameters, **parameters))
        for name, parameters in ablations.items()
    }


def compare_systems(X, labels, pretrain_fraction, args):
    """Return the scores of every run of `compare`, and the names of the ablations among them."""
    epoch_parameters = {} if args.max_epochs is None else {"max_epochs": args.max_epochs}
    ablations = make_ablation_systems(X, epoch_parameters)
    systems = make_main_systems(X, epoch_parameters) | ablations
    pipelines = {name: Pipeline(system.steps) for name, system in systems.items()}
    grids = {name: system.make_param_grid(args.candidates) for name, system in systems.items()}
    _, scores = compare(
        X,
        labels,
        pipelines,
        cv=args.splits,
        test_size=TEST_FRACTION,
        pretrain_size=pretrain_fraction,
        n_runs=args.runs,
        param_grids=grids if args.candidates > 1 else None,
        return_scores=True,
        n_jobs=args.jobs,
        random_state=args.seed,
    )
    return scores, list(ablations)


def format_task_section(title, scores, ablation_names):
    """Return one task's heading, sample sizes, main table and ablation table as Markdown."""
    summary = summarize(scores)
    columns = {
        label: summary[name].map("{:.3f}".format) + summary[f"{name}_se"].map(" ± {:.3f}".format)
        for name, label in METRICS.items()
    }
    cells = pd.DataFrame(columns).rename_axis("System")
    seconds = summary["seconds"].map("{:.1f}".format)
    main_table = cells.drop(ablation_names).assign(Seconds=seconds)

    p_values = summarize(scores, FULL_MODEL)["auroc_p"]
    ablation_table = cells.loc[[FULL_MODEL, *ablation_names]]
    ablation_table["p (AUROC)"] = p_values.map("{:.3f}".format, na_action="ignore").fillna("")
    ablation_table = ablation_table.rename({FULL_MODEL: "Full"}).rename_axis("Ablation (LSTM head)")

    train_size, test_size = scores[["n_train", "n_test"]].mean()
    paragraphs = [
        f"## {title}",
        f"About {train_size:.0f} training and {test_size:.0f} test samples per split.",
        format_markdown_table(main_table),
        format_markdown_table(ablation_table),
    ]
    return "\n\n".join(paragraphs)


def compute_differences(scores, system, comparator):
    """Return a row per task: each metric of ``system`` minus ``comparator``'s, and a p-value."""
    summary = summarize(scores, comparator).swaplevel()
    differences = summary.loc[system, list(METRICS)] - summary.loc[comparator, list(METRICS)]
    return differences.assign(auroc_p=summary.loc[system, "auroc_p"])


def count_supporting_comparisons(claim, scores):
    """Return the row for ``claim``: how many comparisons over all tasks support it, by metric."""
    differences = pd.concat([compute_differences(scores, *pair) for pair in claim.comparisons])
    row = {"Paper": claim.paper_result}
    for name, label in METRICS.items():
        row[label] = f"{(differences[name] > 0).sum()} of {len(differences)}"
    significant = differences.loc[differences["auroc_p"] < SIGNIFICANCE_LEVEL, "auroc"]
    significant_counts = f"{(significant > 0).sum()} for, {(significant < 0).sum()} against"
    row[f"AUROC, p < {SIGNIFICANCE_LEVEL}"] = significant_counts
    return row


def format_claims_table(scores):
    rows = {claim.description: count_supporting_comparisons(claim, scores) for claim in CLAIMS}
    return format_markdown_table(pd.DataFrame.from_dict(rows, orient="index").rename_axis("Claim"))


def describe_protocol(args, minutes):
    run_count = args.splits * args.runs
    runs = f"{args.splits} splits of {args.runs} run(s) each"
    if run_count < PAPER_RUN_COUNT:
        runs += f": {run_count} runs, below the paper's {PAPER_RUN_COUNT}"
    tuning = f"5-fold tuning of {args.candidates} settings" if args.candidates > 1 else "no tuning"
    sentences = [
        f"sklearn-caat {version('sklearn-caat')}, {minutes:.1f} minutes, seed {args.seed}.",
        f"Means ± standard errors over {runs}.",
        f"Heads had {tuning}; the paper tunes them by 5-fold cross-validation.",
        "Each embedding was pre-trained once, with default settings; the paper tunes these too.",
        "Raw input, the LSTM autoencoder, OvO and BEHRT use the default embedder's steps, and",
        "`from_paper()` every time point. The random forest and the SVM use the mean over steps.",
        "Every head uses balanced class weights.",
    ]
    if args.max_epochs is not None:
        sentences.append(f"Networks had at most {args.max_epochs} epoch(s).")
    return " ".join(sentences)


def main(argv=None):
    args = parse_arguments(argv)
    start = time.perf_counter()
    sections = []
    all_scores = []
    # Load every data set first, so that a wrong path fails before any fit.
    for name, X, labels, pretrain_fraction in list(iter_datasets(args)):
        scores, ablation_names = compare_systems(X, labels, pretrain_fraction, args)
        scores["task"] = f"{name}: " + scores["task"].str.replace("_", " ")
        all_scores.append(scores)
        for title, task_scores in scores.groupby("task", sort=False):
            section = format_task_section(title, task_scores.drop(columns="task"), ablation_names)
            print(section, end="\n\n", flush=True)
            sections.append(section)
    minutes = (time.perf_counter() - start) / 60
    conclusion = [
        "## Which claims hold",
        format_claims_table(pd.concat(all_scores)),
        describe_protocol(args, minutes),
    ]
    print(*conclusion, sep="\n\n")
    if args.output:
        with write_atomically(args.output) as path:
            path.write_text("\n\n".join(sections + conclusion) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
