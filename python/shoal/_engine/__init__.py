"""The engine behind `shoal.initialize`. It converts arguments and installs hooks; C++ does the work."""
