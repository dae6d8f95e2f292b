"""Records, intervals, findings and the regression gate. Nothing here imports torch."""
