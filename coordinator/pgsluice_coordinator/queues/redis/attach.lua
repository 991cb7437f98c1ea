#!lua flags=allow-oom
-- Ties the queue to a database, unless it is tied to another. Returns the database that it was tied to.
-- ARGV: database, "1" to take it from another.
local before = redis.call('HGET', QUEUE, 'database')
if before ~= ARGV[1] and (not before or ARGV[2] == '1') then redis.call('HSET', QUEUE, 'database', ARGV[1]) end
return before
