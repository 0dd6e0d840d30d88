"""Devices, precision, processes and collectives: the one runtime under both the Trainer and Fabric."""
