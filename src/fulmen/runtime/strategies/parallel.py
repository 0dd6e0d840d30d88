from fulmen.runtime.strategies.base import Strategy


class ParallelStrategy(Strategy): ...
