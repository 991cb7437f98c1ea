#!lua flags=allow-oom
-- ARGV: the queue's limit in bytes, or "" for the default.
if ARGV[1] == '' then return redis.call('HDEL', QUEUE, 'limit') end
return redis.call('HSET', QUEUE, 'limit', ARGV[1])
