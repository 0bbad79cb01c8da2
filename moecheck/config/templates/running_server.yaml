    # api_key_env: MY_API_KEY  # the variable that holds its key
    # concurrency: 64  # the most requests in flight
