"""What tilewise knows of other libraries. Each module imports its library, and is itself imported on first use."""
