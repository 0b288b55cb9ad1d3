"""The backend that uses plain torch operations."""
