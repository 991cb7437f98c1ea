#!lua flags=allow-oom
-- The streams that have grown since a position, and those named.
-- Returns {database, position, now, losses, new losses, bell, then name, last position, state for each stream}.
-- ARGV: since, then names.
local totals = redis.call('HMGET', QUEUE, 'database', 'position', 'losses', 'losses_reported', 'asleep')
local position, named = tonumber(totals[2]) or 0, {}
local losses, reported = tonumber(totals[3]) or 0, tonumber(totals[4]) or 0
local bell = redis.call('XREVRANGE', PREFIX .. 'bell', '+', '-', 'COUNT', 1)[1]
local reply = {totals[1], position, now(), losses, losses - reported, bell and bell[1] or '0'}
if losses ~= reported then redis.call('HSET', QUEUE, 'losses_reported', losses) end

local function add(name, last, state)
  for _, value in ipairs({name, last, state}) do reply[#reply + 1] = value end
end

-- These are looked at closely, since something other than our scripts may have changed them.
for i = 2, #ARGV do
  local name = ARGV[i]
  local key, state = PREFIX .. 'stream:' .. name, load_stream(name)
  named[name] = true
  if redis.call('XLEN', key) == 0 then
    drop_stream(name, state)
  else
    local last = position_of(redis.call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1])
    state[HEAD] = position_of(redis.call('XRANGE', key, '-', '+', 'COUNT', 1)[1])
    if last > reply[2] then
      reply[2] = last
      redis.call('HSET', QUEUE, 'position', int(last))
    end
    add(name, last, cmsgpack.pack(state))
  end
end

local grown = redis.call('ZRANGE', PREFIX .. 'active', '(' .. ARGV[1], '+inf', 'BYSCORE', 'WITHSCORES')
for i = 1, #grown, 2 do
  if not named[grown[i]] then
    add(grown[i], tonumber(grown[i + 1]), redis.call('HGET', QUEUE, 'stream:' .. grown[i]))
  end
end
-- While writes keep coming the service polls, and producers are spared the bell.
if #grown == 0 and totals[5] ~= '1' then redis.call('HSET', QUEUE, 'asleep', '1') end
return reply
