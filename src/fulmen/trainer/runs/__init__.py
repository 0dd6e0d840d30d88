"""Which run a fit is: its identity, its record, and the choice of a run to go on with."""
