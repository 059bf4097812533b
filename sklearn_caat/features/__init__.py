"""The paths under which format 2 pickles of `make_linear` name their classes."""
