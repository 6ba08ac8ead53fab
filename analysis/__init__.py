"""Reading logs, of live nodes and simulated ones alike."""
