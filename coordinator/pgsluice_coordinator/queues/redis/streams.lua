-- Shared by the service's scripts.
local function position_of(entry) return tonumber(string.match(entry[1], '^%d+')) end

local function load_stream(name)
  local packed = redis.call('HGET', QUEUE, 'stream:' .. name)
  return packed and cmsgpack.unpack(packed) or {0, 0, 0, 0, 0, 0, 0}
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
  give_room_back(name, state[ADDED] - state[REMOVED] + (state[OVERHEAD] or 0))
  redis.call('DEL', PREFIX .. 'stream:' .. name, PREFIX .. 'fences:' .. name)
  redis.call('HDEL', QUEUE, 'stream:' .. name)
  redis.call('ZREM', PREFIX .. 'active', name)
end
