from sklearn_caat._features import TableScaler as TableScale

__all__ = ["TableScale"]
