"""The messages between peers. `make proto` generates the Python from the proto."""
