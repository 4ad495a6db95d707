"""The problem definition: policies, features and known costs."""
