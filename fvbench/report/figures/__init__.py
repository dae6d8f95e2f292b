"""The figures. Importing any module here imports matplotlib."""
