-- Shared by the service's scripts.
local function position_of(entry) return tonumber(string.match(entry[1], '^%d+')) end

-- A bundle says where its first message is. Any other entry has only one.
local function start_of(entry) return entry[2][3] == 'from' and tonumber(entry[2][4]) or position_of(entry) end

-- The position of a stream's first message that is not acknowledged, given its first entry.
local function head_of(state, entry) return math.min(position_of(entry), math.max(state[FIRST], start_of(entry))) end

local function load_stream(name)
  local packed = redis.call('HGET', QUEUE, 'stream:' .. name)
  local state = packed and cmsgpack.unpack(packed) or {0, 0, 0, 0, 0, 0, 0}
  state[OVERHEAD], state[FIRST] = state[OVERHEAD] or 0, state[FIRST] or state[HEAD]
  return state
end

-- What Redis itself knows of a stream: its first and last entries, and how many have gone, by whoever's hand.
local function inspect_stream(name)
  local key, info = PREFIX .. 'stream:' .. name, {}
  if redis.call('EXISTS', key) == 0 then return {gone = 0} end
  local flat = redis.call('XINFO', 'STREAM', key)
  for i = 1, #flat, 2 do info[flat[i]] = flat[i + 1] end
  return {head = info['first-entry'], tail = info['last-entry'], gone = info['entries-added'] - info['length'],
    last_deleted = position_of({info['max-deleted-entry-id']})}
end

-- Whether something other than the service has removed entries. DEL restarts the count, but it also moves the head.
local function may_be_erased(state, found)
  if state[ROWS] == 0 then return false end
  -- A stream has no count of its own until this release first trims it.
  local trimmed = state[TRIMMED] or (state[REMOVED] == 0 and 0 or found.gone)
  return not found.head or position_of(found.head) > state[HEAD] or found.gone ~= trimmed
end

-- Nothing more of the producer's is pending in the channel. It is forgotten only once that holds for all channels.
local function close_channel(producer, channel, lifetime)
  local key, kind = PREFIX .. 'producer:' .. producer, string.sub(channel, 1, 5)
  redis.call('HDEL', key, channel, 'done:' .. channel, 'passed:' .. channel)
  if kind == 'bulk:' then redis.call('HINCRBY', key, 'open_bulk', -1) end
  if kind == 'call:' and redis.call('HEXISTS', key, 'open_calls') == 1 then
    redis.call('HINCRBY', key, 'open_calls', -1)
  end
  if redis.call('HINCRBY', key, 'open', -1) == 0 then
    redis.call('EXPIRE', key, lifetime)
    redis.call('EXPIRE', PREFIX .. 'verdicts:' .. producer, lifetime)
    redis.call('ZREM', PREFIX .. 'pending', producer)
  end
end

local function give_room_back(name, bytes)
  if bytes <= 0 then return end
  local channel_field = 'bytes:' .. string.match(name, '^[^@]*')
  if redis.call('HINCRBY', QUEUE, channel_field, int(-bytes)) <= 0 then redis.call('HDEL', QUEUE, channel_field) end
  redis.call('HINCRBY', QUEUE, 'bytes', int(-bytes))
  if string.sub(name, 1, 4) ~= 'row:' then redis.call('HINCRBY', QUEUE, 'bulk_bytes', int(-bytes)) end
end

-- Never by more than the stream is known to hold, so that a stray entry cannot skew the totals.
local function free_bytes(name, state, bytes)
  bytes = math.max(0, math.min(bytes, state[ADDED] - state[REMOVED]))
  state[REMOVED] = state[REMOVED] + bytes
  give_room_back(name, bytes)
end

local function drop_stream(name, state)
  give_room_back(name, state[ADDED] - state[REMOVED] + state[OVERHEAD])
  redis.call('DEL', PREFIX .. 'stream:' .. name, PREFIX .. 'fences:' .. name)
  redis.call('HDEL', QUEUE, 'stream:' .. name)
  redis.call('ZREM', PREFIX .. 'active', name)
end
