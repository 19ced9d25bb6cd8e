source: hub
