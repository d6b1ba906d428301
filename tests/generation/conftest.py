from tests.models.conftest import folder, saved

__all__ = ["folder", "saved"]
