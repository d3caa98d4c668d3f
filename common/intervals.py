from common.meters import as_texts, of_share

__all__ = ["as_texts", "of_share"]
