"""The hardware, in numpy alone: fault maps, mappings, and the values that faulty cells can hold."""
