"""The model of results.json."""

METRICS = {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "best_rougeL": "Best ROUGE-L",
    "nerr": "NERR",
    "nerr_numeric": "NERR, numeric",
    "nerr_character": "NERR, words",
    "nerr_anywhere": "NERR, anywhere",
    "token_recovery": "Token recovery",
    "token_precision": "Token precision",
    "token_recovery_sensitive": "Sensitive tokens",
    "token_recovery_other": "Other tokens",
    "crosstalk": "Crosstalk",
    "exact": "Exact",
}
