"""`load_policy` now applies this trick itself."""


def add_embedding_rows_in_place(model: object) -> None:
    pass
