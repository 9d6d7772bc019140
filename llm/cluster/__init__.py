"""The processes of one job: how they are started, find each other, agree and end."""
