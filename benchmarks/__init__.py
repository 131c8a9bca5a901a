"""The benchmark programs, and the harness behind `./dev bench` that runs them under tilewise and its peers."""
