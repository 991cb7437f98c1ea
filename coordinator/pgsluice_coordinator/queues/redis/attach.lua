#!lua flags=allow-oom
-- Ties the queue to a database and a leader. Returns 0, having changed nothing, if another process got there first.
-- Otherwise returns the next position.
-- ARGV: the `database` and `leader` fields as they were read; then their new values, the queue's id, a position, and
-- the new `server` and `addresses`.
local before = redis.call('HMGET', QUEUE, 'database', 'leader', 'position')
if (before[1] or '') ~= ARGV[1] or (before[2] or '') ~= ARGV[2] then return 0 end

-- Any loss is on record by now. Rising above the old high-water mark keeps it from being found again.
local position = int(math.max(tonumber(before[3]) or 0, tonumber(ARGV[6]), now()))
redis.call('HSET', QUEUE, 'database', ARGV[3], 'leader', ARGV[4], 'leader_at', int(now()), 'id', ARGV[5],
  'position', position, 'witnessed', position, 'server', ARGV[7], 'addresses', ARGV[8])

-- No survey would show a stream that someone has removed from the index.
for _, field in ipairs(redis.call('HKEYS', QUEUE)) do
  local name = string.match(field, '^stream:(.*)')
  if name then redis.call('ZADD', PREFIX .. 'active', 'NX', position, name) end
end
return tonumber(position) + 1
