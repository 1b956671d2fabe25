"""Devices and processes: the device mesh, sharding, launching ranks and stopping them."""
