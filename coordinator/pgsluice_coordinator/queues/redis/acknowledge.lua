#!lua flags=allow-oom
-- After a commit: drops what was applied, and tells receipts. It works on a full Redis, to empty it.
-- Returns nil, having changed nothing, if a stream no longer starts with the entries that were applied.
-- Otherwise returns the streams that end in entries which no survey will show.
local streams, marks, verdicts, returned = unpack(cmsgpack.unpack(ARGV[1]))
local lifetime, MAX_VERDICTS, MAX_COMMITTED = ARGV[2], 10000, 100

for _, ack in ipairs(streams) do
  local key, first_id, last_id, producer, first = PREFIX .. 'stream:' .. ack[1], unpack(ack, 2, 5)
  local head = redis.call('XRANGE', key, '-', '+', 'COUNT', 1)[1]
  local last = head and (last_id == head[1] and head or redis.call('XRANGE', key, last_id, last_id)[1])
  if not last or head[1] ~= first_id then return nil end
  -- An id can be given out again after a failover, so the entry must be the same message too.
  if producer ~= '' then
    local _, _, found_producer, found_first = pcall(cmsgpack.unpack_limit, last[2][2], 2, 1)
    if found_producer ~= producer or found_first ~= first then return nil end
  end
end

-- Redis does not undo a script that fails halfway, so the order matters. Verdicts and values go before marks, so that
-- a failed write never looks committed. Entries go last, so that whatever was not done is done when they are read again.
for producer, list in pairs(verdicts) do
  local producer_key, key = PREFIX .. 'producer:' .. producer, PREFIX .. 'verdicts:' .. producer
  local known = redis.call('HMGET', producer_key, 'sent', 'verdicts', 'forgotten')
  if known[1] then
    local forgotten = tonumber(known[3]) or 0
    if known[2] and redis.call('EXISTS', key) == 0 then forgotten = tonumber(known[1]) end -- Evicted.
    for _, verdict in ipairs(list) do redis.call('ZADD', key, int(verdict[2]), cmsgpack.pack(verdict)) end
    local excess = redis.call('ZCARD', key) - MAX_VERDICTS
    if excess > 0 then
      forgotten = math.max(forgotten, redis.call('ZRANGE', key, excess - 1, excess - 1, 'WITHSCORES')[2])
      redis.call('ZREMRANGEBYRANK', key, 0, excess - 1)
    end
    redis.call('HSET', producer_key, 'verdicts', 1, 'forgotten', int(forgotten))
    if redis.call('TTL', producer_key) > 0 then redis.call('EXPIRE', key, lifetime) end
  end
end

if #returned > 0 then
  local values_key, times_key, time = PREFIX .. 'returned', PREFIX .. 'returned_at', now()
  local seconds, most_bytes, ENTRY_BYTES = tonumber(ARGV[4]), tonumber(ARGV[5]), 320
  local bytes = tonumber(redis.call('HGET', values_key, 'bytes')) or 0
  for _, each in ipairs(returned) do
    redis.call('ZADD', times_key, int(time), each[1])
    bytes = bytes + redis.call('HSET', values_key, each[1], each[2]) * (#each[2] + ENTRY_BYTES)
  end
  -- It drops somewhat more than it adds, and no more, so that Redis is never held up for long.
  for _ = 1, 2 * #returned + 100 do
    local field, stored_at = unpack(redis.call('ZRANGE', times_key, 0, 0, 'WITHSCORES'))
    if not field or (bytes <= most_bytes and time - stored_at < seconds * 1000000) then break end
    local size = redis.call('HSTRLEN', values_key, field)
    bytes = bytes - redis.call('HDEL', values_key, field) * (size + ENTRY_BYTES)
    redis.call('ZREM', times_key, field)
  end
  redis.call('HSET', values_key, 'bytes', int(bytes))
  redis.call('EXPIRE', values_key, seconds)
  redis.call('EXPIRE', times_key, seconds)
end

for _, mark in ipairs(marks) do
  local producer, channel, applied = unpack(mark)
  local producer_key = PREFIX .. 'producer:' .. producer
  local known = redis.call('HMGET', producer_key, channel, 'done:' .. channel, 'open_calls')
  if known[1] and applied >= tonumber(known[1]) then
    redis.call('HDEL', producer_key, channel, 'done:' .. channel)
    if string.sub(channel, 1, 5) == 'bulk:' then redis.call('HINCRBY', producer_key, 'open_bulk', -1) end
    if string.sub(channel, 1, 5) == 'call:' and known[3] then
      redis.call('HINCRBY', producer_key, 'open_calls', -1)
    end
    -- A producer is forgotten only once nothing of it is pending.
    if redis.call('HINCRBY', producer_key, 'open', -1) == 0 then
      redis.call('EXPIRE', producer_key, lifetime)
      redis.call('EXPIRE', PREFIX .. 'verdicts:' .. producer, lifetime)
    end
  elseif known[1] and applied > tonumber(known[2]) then
    redis.call('HSET', producer_key, 'done:' .. channel, int(applied))
  end
end

-- This is Redis's high-water mark for the database.
redis.call('HSET', QUEUE, 'commits', ARGV[3])
local committed_key, time, channels = PREFIX .. 'committed', int(now()), {}
for _, mark in ipairs(marks) do channels[mark[2]] = true end
for channel in pairs(channels) do redis.call('ZADD', committed_key, time, channel) end
redis.call('ZREMRANGEBYRANK', committed_key, 0, -MAX_COMMITTED - 1)

local strays = {}
for _, ack in ipairs(streams) do
  local name, last_id, rows, bytes, partial = ack[1], ack[3], unpack(ack, 6, 8)
  local key, state = PREFIX .. 'stream:' .. name, load_stream(name)
  local position, sequence = string.match(last_id, '^(%d+)-(%d+)$')
  -- `partial` counts the rows applied of a last entry that is not finished, and so stays.
  local first_kept = partial > 0 and last_id or position .. '-' .. int(sequence + 1)
  local head = redis.call('XRANGE', key, first_kept, '+', 'COUNT', 1)[1]
  if head then
    redis.call('XTRIM', key, 'MINID', first_kept)
    free_bytes(name, state, bytes)
    state[ROWS] = math.max(0, state[ROWS] + state[PARTIAL] - rows - partial)
    state[PARTIAL], state[HEAD] = partial, position_of(head)
    redis.call('HSET', QUEUE, 'stream:' .. name, cmsgpack.pack(state))
    redis.call('ZREMRANGEBYSCORE', PREFIX .. 'fences:' .. name, '-inf', '(' .. int(state[HEAD]))
    if partial == 0 and tonumber(redis.call('ZSCORE', PREFIX .. 'active', name) or 0) <= tonumber(position) then
      strays[#strays + 1] = name
    end
  else
    drop_stream(name, state)
  end
end

return strays
