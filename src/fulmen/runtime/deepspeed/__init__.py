"""DeepSpeed's engine as a strategy. The package itself is imported only when the strategy is built."""
