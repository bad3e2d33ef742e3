"""report.html, built from results.json alone. Nothing here imports torch."""
