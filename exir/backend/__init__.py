"""What any backend's partitioner needs: the search, its validation, and the reasons for CPU ops."""
