"""Deciding what ships: the gate, fleets of chips, and sweeps over fault rates."""
