"""The interface that attacks implement, and the pipeline that runs them."""
