"""The same jobs in other libraries. A module imports its library, so import it inside a benchmark."""
