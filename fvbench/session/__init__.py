"""What the plug-in does once a pytest session turns out to hold fvbench cases."""
