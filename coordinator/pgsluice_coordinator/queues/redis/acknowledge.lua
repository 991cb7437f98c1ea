#!lua flags=allow-oom
-- After a commit: drops what was applied, and tells receipts. It works on a full Redis, to empty it.
-- It changes nothing, and returns "erased", if a stream may lack entries that the service has not applied. Nor does
-- it, and it returns nil, if a stream no longer starts with the entries that were applied.
-- Otherwise returns the streams that end in entries which no survey will show.
-- ARGV: what acknowledgements.py packs, the lifetime of a producer, the last commits, the lifetime of returned
-- values, and the most bytes for those, and again for verdicts.
local streams, marks, verdicts, returned, added, removed = unpack(cmsgpack.unpack(ARGV[1]))
local lifetime, most_bytes, MAX_COMMITTED = ARGV[2], tonumber(ARGV[5]), 100

local states, found = {}, {}
local function is_intact(name)
  if states[name] then return true end
  states[name] = load_stream(name)
  if states[name][ROWS] == 0 then return true end
  found[name] = inspect_stream(name)
  return not may_be_erased(states[name], found[name])
end

for _, ack in ipairs(streams) do
  if not is_intact(ack.name) then return 'erased' end
end
-- A mark vouches for all of its producer's earlier writes in the channel, which may be in either of two streams.
for _, mark in ipairs(marks) do
  if not (is_intact(mark[2]) and is_intact(mark[2] .. '@' .. mark[1])) then return 'erased' end
end

for _, ack in ipairs(streams) do
  local key = PREFIX .. 'stream:' .. ack.name
  found[ack.name] = found[ack.name] or inspect_stream(ack.name)
  local head, tail = found[ack.name].head, found[ack.name].tail
  local last = head and (ack.last_id == tail[1] and tail or redis.call('XRANGE', key, ack.last_id, ack.last_id)[1])
  if not last or head[1] ~= ack.first_id or head_of(states[ack.name], head) ~= ack.first_position then return nil end
  -- An id can be given out again after a failover, so the entry must be the same message too.
  if ack.producer ~= '' then
    local _, _, producer, first = pcall(cmsgpack.unpack_limit, last[2][2], 2, 1)
    if producer ~= ack.producer or first ~= ack.entry_first then return nil end
  end
end

-- Redis does not undo a script that fails halfway, so the order matters. Verdicts and values go before marks, so that
-- a failed write never looks committed. Entries go last, so that whatever was not done is done when they are read again.
local producers_judged = 0
for producer, list in pairs(verdicts) do
  keep_verdicts(producer, list, lifetime)
  producers_judged = producers_judged + 1
end
if producers_judged > 0 then bound_verdicts(most_bytes, producers_judged) end

if #returned > 0 then
  local values_key, times_key, time = PREFIX .. 'returned', PREFIX .. 'returned_at', now()
  local seconds, ENTRY_BYTES = tonumber(ARGV[4]), 320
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

local ASIDE = PREFIX .. 'aside'
for _, span in ipairs(added) do
  local place, done = span[1] .. ' ' .. span[2], redis.call('HGET', PREFIX .. 'producer:' .. span[1], 'done:' .. span[2])
  if done and tonumber(done) < span[3] then -- Otherwise Redis has forgotten that write.
    redis.call('ZADD', ASIDE, 0, place)
    redis.call('ZADD', ASIDE .. ':' .. place, int(span[4]), int(span[3]))
  end
end
for _, span in ipairs(removed) do redis.call('ZREM', ASIDE .. ':' .. span[1] .. ' ' .. span[2], int(span[3])) end

-- `done:` stays behind a producer's oldest write aside, and `passed:` then says how far its other writes have got.
local has_aside = redis.call('EXISTS', ASIDE) == 1
for _, mark in ipairs(marks) do
  local producer, channel, applied = unpack(mark)
  local producer_key, place = PREFIX .. 'producer:' .. producer, producer .. ' ' .. channel
  local known = redis.call('HMGET', producer_key, channel, 'done:' .. channel, 'passed:' .. channel)
  local oldest = has_aside and redis.call('ZRANGE', ASIDE .. ':' .. place, 0, 0)[1]
  applied = math.max(applied, tonumber(known[3] or known[2]) or 0)
  if known[1] and oldest then
    redis.call('HSET', producer_key, 'done:' .. channel, int(math.min(applied, oldest - 1)), 'passed:' .. channel, int(applied))
  elseif known[1] and applied >= tonumber(known[1]) then
    close_channel(producer, channel, lifetime)
  elseif known[1] then
    redis.call('HSET', producer_key, 'done:' .. channel, int(applied))
    if known[3] then redis.call('HDEL', producer_key, 'passed:' .. channel) end
  end
  if has_aside and not oldest then redis.call('ZREM', ASIDE, place) end
end

-- This is Redis's high-water mark for the database.
redis.call('HSET', QUEUE, 'commits', ARGV[3])
local committed_key, time, channels = PREFIX .. 'committed', int(now()), {}
for _, mark in ipairs(marks) do channels[mark[2]] = true end
for channel in pairs(channels) do redis.call('ZADD', committed_key, time, channel) end
redis.call('ZREMRANGEBYRANK', committed_key, 0, -MAX_COMMITTED - 1)

local strays = {}
for _, ack in ipairs(streams) do
  local name, entry_stays = ack.name, ack.resume_at > 0
  local key, state = PREFIX .. 'stream:' .. name, states[name]
  local position, sequence = string.match(ack.last_id, '^(%d+)-(%d+)$')
  local first_kept = entry_stays and ack.last_id or position .. '-' .. int(sequence + 1)
  local head = redis.call('XRANGE', key, first_kept, '+', 'COUNT', 1)[1]
  if head then
    state[TRIMMED] = found[name].gone + redis.call('XTRIM', key, 'MINID', first_kept)
    free_bytes(name, state, ack.bytes)
    state[ROWS] = math.max(0, state[ROWS] + state[PARTIAL] - ack.rows - ack.partial)
    state[PARTIAL], state[HEAD] = ack.partial, position_of(head)
    state[FIRST] = entry_stays and ack.resume_at or start_of(head)
    redis.call('HSET', QUEUE, 'stream:' .. name, cmsgpack.pack(state))
    redis.call('ZREMRANGEBYSCORE', PREFIX .. 'fences:' .. name, '-inf', '(' .. int(state[HEAD]))
    if not entry_stays and tonumber(redis.call('ZSCORE', PREFIX .. 'active', name) or 0) <= tonumber(position) then
      strays[#strays + 1] = name
    end
  else
    drop_stream(name, state)
  end
end

return strays
