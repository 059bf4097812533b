"""The systems that the CAAT-EHR paper compares with, as scikit-learn estimators."""

from sklearn_caat.estimators.autoencoder import LSTMAutoencoder
from sklearn_caat.estimators.behrt import BEHRTClassifier
from sklearn_caat.estimators.ovo import OvOClassifier

__all__ = ["BEHRTClassifier", "LSTMAutoencoder", "OvOClassifier"]
