from sklearn_caat._features import ColumnScaler as Scale

__all__ = ["Scale"]
