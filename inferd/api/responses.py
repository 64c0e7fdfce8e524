"""For app.py, until it takes this from errors.py."""

from inferd.api.errors import ApiError as ApiError
