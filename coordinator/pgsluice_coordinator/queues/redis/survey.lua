#!lua flags=allow-oom
-- The streams that have grown since a position, and those named. Returns nil if the queue is not the one attached to.
-- Returns "erased" if a named stream may lack entries that the service has not applied.
-- Otherwise returns {position, witnessed, now, losses, losses reported, waits, bell, then name, last position, state ...}.
-- ARGV: database, leader or "" for a tool, "1" if the leader's lease is sure, since, then names.
-- Each write costs a sync of the disk, so these two are renewed only this often, in microseconds.
local WITNESS_EVERY, VOUCH_EVERY = 50000, 2000000
local totals = redis.call('HMGET', QUEUE,
  'database', 'position', 'losses', 'losses_reported', 'asleep', 'witnessed', 'leader', 'leader_at', 'waits')
local position, witnessed, is_leader, named = tonumber(totals[2]) or 0, tonumber(totals[6]) or 0, ARGV[2] ~= '', {}
if is_leader and (totals[1] ~= ARGV[1] or totals[7] ~= ARGV[2]) or position < tonumber(ARGV[4]) then return nil end

local bell = redis.call('XREVRANGE', PREFIX .. 'bell', '+', '-', 'COUNT', 1)[1]
local reply = {position, witnessed, now(), tonumber(totals[3]) or 0, tonumber(totals[4]) or 0, tonumber(totals[9]) or 0,
  bell and bell[1] or '0'}

local function add(name, last, state)
  for _, value in ipairs({name, last, state}) do reply[#reply + 1] = value end
end

-- These are looked at closely, since something other than our scripts may have changed them.
for i = 5, #ARGV do
  local name = ARGV[i]
  local state, found = load_stream(name), inspect_stream(name)
  if may_be_erased(state, found) then return 'erased' end
  named[name] = true
  if not found.head then
    drop_stream(name, state)
  else
    local last = position_of(found.tail)
    state[FIRST] = head_of(state, found.head)
    if last > reply[1] then
      reply[1] = last
      redis.call('HSET', QUEUE, 'position', int(last))
    end
    add(name, last, cmsgpack.pack(state))
  end
end

local grown = redis.call('ZRANGE', PREFIX .. 'active', '(' .. ARGV[4], '+inf', 'BYSCORE', 'WITHSCORES')
for i = 1, #grown, 2 do
  if not named[grown[i]] then
    add(grown[i], tonumber(grown[i + 1]), redis.call('HGET', QUEUE, 'stream:' .. grown[i]))
  end
end
if not is_leader then return reply end

-- While writes keep coming the service polls, and producers are spared the bell.
if #grown == 0 and totals[5] ~= '1' then redis.call('HSET', QUEUE, 'asleep', '1') end
if reply[1] > witnessed + (#grown == 0 and 0 or WITNESS_EVERY) then
  reply[2] = reply[1]
  redis.call('HSET', QUEUE, 'witnessed', int(reply[2]))
end
if ARGV[3] == '1' and math.abs(reply[3] - (tonumber(totals[8]) or 0)) > VOUCH_EVERY then
  redis.call('HSET', QUEUE, 'leader_at', int(reply[3]))
end
return reply
