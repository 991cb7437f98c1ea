#!lua
-- Appends all of a send's messages, or none.
-- ARGV: producer, previous, idle, default limit; then channel, first, rows, width, body for each message; and last,
-- the send's token, and "1" if the producer may be told to start again under a new name.
-- A message may be a bundle, as bundles.py describes.
-- It returns the token, or {token, why not, ...}.
-- Most sends hold one message, and each redis.call costs as much as the rest of the script, so the first
-- message's fields are fetched along with the totals.
local call, tonumber = redis.call, tonumber
local producer, producer_key, previous = ARGV[1], PREFIX .. 'producer:' .. ARGV[1], tonumber(ARGV[2])
if #ARGV % 5 ~= 1 then return redis.error_reply('ERR a send must end with its token, and a 0 or a 1') end
local token = ARGV[#ARGV - 1]
-- Redis allocates 4 KiB for a stream's first entry. The rest of its overhead is its key, and its producer's.
local FENCE_BYTES, ENTRY_OVERHEAD_BYTES, STREAM_OVERHEAD_BYTES = 262144, 64, 6144

local known = call('HMGET', producer_key, 'sent', 'open', 'open_bulk', ARGV[5], 'token', 'open_calls')
local sent, open, open_bulk = tonumber(known[1]) or 0, tonumber(known[2]) or 0, tonumber(known[3]) or 0
local open_calls = tonumber(known[6]) or 0
if token == known[5] then
  -- A resend. The write gives a WAIT that follows something to wait for.
  call('HINCRBY', producer_key, 'resends', 1)
  return token
end
if sent > previous then return {token, 'diverged', sent, known[5] or ''} end
if not known[1] and ARGV[#ARGV] == '1' and (previous > 0 or ARGV[3] == '1') then
  if ARGV[3] ~= '1' then call('HINCRBY', QUEUE, 'losses', 1) end
  return {token, 'forgotten'}
end

-- A row write behind its producer's bulk writes or calls gets a stream of its own, where it delays nobody else.
local function stream_for(channel)
  return (open_bulk + open_calls == 0 and string.sub(channel, 1, 4) == 'row:') and channel or channel .. '@' .. producer
end

local function entry_of(first, rows, width, body)
  return '\149' .. cmsgpack.pack(producer, first, rows, width) .. struct.pack('>BI4', 198, #body) .. body
end

-- A body begins with its options, and these bytes are the priority "high". A busy service is rung only for those.
local function is_urgent(body) return string.find(string.sub(body, 1, 24), '\164high', 1, true) end

local first_stream = stream_for(ARGV[5])
local stream_field, bytes_field = 'stream:' .. first_stream, 'bytes:' .. ARGV[5]
local totals = call('HMGET', QUEUE, stream_field, bytes_field, 'position', 'bytes', 'bulk_bytes', 'limit', 'asleep')
local position = math.max(tonumber(totals[3]) or 0, now())
local bytes, limit = tonumber(totals[4]) or 0, tonumber(totals[6] or ARGV[4])

-- Under load, nearly every send is one row write that joins its producer's others in a shared stream. That changes
-- only a few numbers, and needs none of the tables below, which cost as much as all of the commands.
if #ARGV == 11 and ARGV[7] == '1' and first_stream == ARGV[5] and totals[1] and known[4] and sent == previous
    and totals[7] ~= '1' and not is_urgent(ARGV[9]) then
  local state, width = cmsgpack.unpack(totals[1]), tonumber(ARGV[8])
  local entry = entry_of(assert(tonumber(ARGV[6])), 1, assert(width), ARGV[9])
  local size, channel_bytes = #entry + ENTRY_OVERHEAD_BYTES, tonumber(totals[2]) or 0
  state[ROWS], state[ADDED], state[WIDTH] = state[ROWS] + 1, state[ADDED] + size, width
  if channel_bytes <= 3 * (limit - bytes - size) and state[ADDED] - state[FENCED] < FENCE_BYTES then
    local id = int(position + 1)
    call('XADD', PREFIX .. stream_field, id, 'm', entry)
    call('ZADD', PREFIX .. 'active', id, first_stream)
    call('HSET', QUEUE, 'position', id, 'bytes', int(bytes + size), bytes_field, int(channel_bytes + size),
      stream_field, cmsgpack.pack(state))
    call('HSET', producer_key, 'sent', ARGV[6], 'token', token, ARGV[5], ARGV[6])
    return token
  end
end

local bulk_bytes, must_ring = tonumber(totals[5]) or 0, totals[7] == '1'
local was_open, channels, streams, entries = open > 0, {}, {}, {}
local first_position, last_number = position + 1, 0
local BUNDLE, MAX_MESSAGES = '\147\2\129\166bundle\148', 2048
local queue_fields, producer_fields = {'position', '', 'bytes', ''}, {'sent', '', 'token', token}

local function put(fields, name, value)
  local count = #fields
  fields[count + 1], fields[count + 2] = name, value
end

-- Nothing is written until every message is known to fit.
for i = 5, #ARGV - 4, 5 do
  local name, first, rows, body = ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2]), ARGV[i + 4]
  local width, kind = tonumber(ARGV[i + 3]), string.match(name, '^(%l+):[^@]+$')
  if (kind ~= 'row' and kind ~= 'bulk' and kind ~= 'call') or not (first and rows and width) or rows < 1 then
    return redis.error_reply('ERR malformed message')
  end
  local stream_name = stream_for(name)
  local channel, stream, overhead = channels[name], streams[stream_name], 0
  local head, id, last = position + 1, position + 1, first + rows - 1
  local is_bundle = string.sub(body, 1, #BUNDLE) == BUNDLE
  if is_bundle then
    local _, first_index, last_index, last_in_bundle = cmsgpack.unpack_limit(body, 3, #BUNDLE)
    if stream or first_index < 0 or first_index > last_index or last_index >= MAX_MESSAGES or last_in_bundle < last then
      return redis.error_reply('ERR malformed message')
    end
    head, id, last = first_position + first_index, first_position + last_index, last_in_bundle
  end
  position, last_number = math.max(position, id), math.max(last_number, last)
  if not stream then
    local stored = i == 5 and totals or call('HMGET', QUEUE, 'stream:' .. stream_name, 'bytes:' .. name)
    if not stored[1] then overhead = STREAM_OVERHEAD_BYTES end
    local state = stored[1] and cmsgpack.unpack(stored[1]) or {0, 0, 0, 0, id, width, 0, overhead, head}
    state[OVERHEAD], state[FIRST] = state[OVERHEAD] or 0, state[FIRST] or state[HEAD]
    stream = {state = state, id = ''}
    streams[stream_name] = stream
    if not channel then
      channel = {bytes = tonumber(stored[2]) or 0, last = 0}
      channels[name] = channel
      if not (was_open and (i == 5 and known[4] or i > 5 and call('HGET', producer_key, name))) then
        open, open_bulk = open + 1, open_bulk + (kind == 'bulk' and 1 or 0)
        open_calls = open_calls + (kind == 'call' and 1 or 0)
        put(producer_fields, 'done:' .. name, int(first - 1))
      end
    end
  end
  must_ring = must_ring or is_urgent(body) or (is_bundle and string.find(body, '\168priority\164high', 1, true))
  local entry = entry_of(first, rows, width, body)
  local size, state = #entry + ENTRY_OVERHEAD_BYTES + overhead, stream.state
  -- The bulk lane gets three quarters of the room, and a channel three times what it leaves free.
  local free = limit - bytes - size
  if kind ~= 'row' then
    free, bulk_bytes = math.min(free, limit * 0.75 - bulk_bytes - size), bulk_bytes + size
  end
  if channel.bytes > 3 * free then return {token, 'full', name} end
  bytes, channel.bytes, stream.id = bytes + size, channel.bytes + size, int(id)
  channel.last = last
  state[ROWS], state[ADDED], state[WIDTH] = state[ROWS] + rows, state[ADDED] + size - overhead, width
  local fence = state[ADDED] - state[FENCED] >= FENCE_BYTES and state[ADDED]
  if fence then state[FENCED] = fence end
  entries[#entries + 1] = {stream_name, stream.id, entry, fence, is_bundle and int(head)}
end

for _, entry in ipairs(entries) do
  local fields = entry[5] and {'m', entry[3], 'from', entry[5]} or {'m', entry[3]}
  call('XADD', PREFIX .. 'stream:' .. entry[1], entry[2], unpack(fields))
  if entry[4] then call('ZADD', PREFIX .. 'fences:' .. entry[1], entry[2], int(entry[4])) end
end
for name, stream in pairs(streams) do
  put(queue_fields, 'stream:' .. name, cmsgpack.pack(stream.state))
  call('ZADD', PREFIX .. 'active', stream.id, name)
end
for name, channel in pairs(channels) do
  put(queue_fields, 'bytes:' .. name, int(channel.bytes))
  put(producer_fields, name, int(channel.last))
end

if sent < previous then
  -- Redis has forgotten writes that it accepted. Their receipts must never read as committed.
  local cause = ARGV[3] == '1' and 'expired' or 'lost'
  call('ZADD', PREFIX .. 'verdicts:' .. producer, ARGV[2], cmsgpack.pack({sent + 1, previous, cause, ''}))
  put(producer_fields, 'verdicts', '1')
  if cause == 'lost' then call('HINCRBY', QUEUE, 'losses', 1) end
end
if open ~= tonumber(known[2]) then
  put(producer_fields, 'open', int(open))
  put(producer_fields, 'open_bulk', int(open_bulk))
  if open_calls > 0 then put(producer_fields, 'open_calls', int(open_calls)) end
end
if not was_open then call('ZADD', PREFIX .. 'pending', 0, producer) end
if known[1] and not was_open then
  call('PERSIST', producer_key)
  call('PERSIST', PREFIX .. 'verdicts:' .. producer)
end
if bulk_bytes ~= tonumber(totals[5]) then put(queue_fields, 'bulk_bytes', int(bulk_bytes)) end
if must_ring then
  put(queue_fields, 'asleep', '0')
  call('XADD', PREFIX .. 'bell', 'MAXLEN', '1', '*', 'b', '')
end
queue_fields[2], queue_fields[4], producer_fields[2] = int(position), int(bytes), int(last_number)
call('HSET', QUEUE, unpack(queue_fields))
call('HSET', producer_key, unpack(producer_fields))
return token
