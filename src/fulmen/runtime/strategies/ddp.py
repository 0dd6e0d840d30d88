from fulmen.runtime.strategies.parallel import ParallelStrategy


class DDPStrategy(ParallelStrategy): ...
