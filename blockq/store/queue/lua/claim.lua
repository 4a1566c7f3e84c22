-- Within a priority, the tenant who has been given the fewest tokens goes next.
write_even_when_full()
local worker, reply = worker_of(token), {blocks = {}, backlogged = {}, now_us = now_us()}
local now, ALONE_TRIES = math.floor(reply.now_us / 1000), SUSPECT_TRIES + 1
local MOST = 256  -- blocks looked at in one call, so that Redis stays responsive
local bytes_left = 2 * 1024 * 1024  -- the block that passes this is the call's last

local function take(name)
  local block = open_block(name)
  if not block then return end
  block.name, block.payloads = name, {}
  for index, id in ipairs(block.ids) do
    local payload = call('HGET', K.requests, id) or ''
    block.payloads[index], bytes_left = payload, bytes_left - #payload
  end
  block.standing = block.tries > ALONE_TRIES and 'dead' or block.tries == ALONE_TRIES and 'alone'
    or block.tries == SUSPECT_TRIES and 'suspect' or 'ordinary'
  call('HSET', K.holders, name, token)
  table.insert(reply.blocks, block)
  return block
end

-- Suspects ---------------------------------------------------------------------------------------
-- A worker runs one suspect at a time, beside ordinary work. If it dies then too, the suspect's
-- last try is on a worker that is idle. Should none be for PATIENCE_MS, one worker stops claiming
-- until it is. Interactive requests are never held up for a suspect.
local PATIENCE_MS = 60000

local function suspect(tries) return call('ZRANGEBYSCORE', K.suspects, whole(-tries), whole(-tries), 'LIMIT', '0', '1')[1] end
local function take_suspect(name) return name and call('ZREM', K.suspects, name) and take(name) end

local function has_only_interactive()
  for name in pairs(claims_of(worker)) do
    if split_lane(lane_of_block(name) or '1') > 1 then return false end
  end
  return true
end

local function must_make_way()
  call('HSETNX', K.meta, 'last_try_since', whole(now))
  local found = call('HMGET', K.meta, 'last_try_since', 'last_try_worker')
  if now - found[1] < PATIENCE_MS then return false end
  if found[2] and call('ZSCORE', K.workers, found[2]) then return found[2] == worker end
  call('HSET', K.meta, 'last_try_worker', worker)
  return true
end

-- Replies whether work of every priority may follow.
local function take_suspects()
  take_suspect(call('ZRANGEBYSCORE', K.suspects, '-inf', whole(-ALONE_TRIES - 1), 'LIMIT', '0', '1')[1])
  if holding == 'alone' then return false end
  local last = suspect(ALONE_TRIES)
  local making_way = last and must_make_way()
  if not last or holding == 'nothing' or (making_way and holding == 'work' and has_only_interactive()) then
    call('HDEL', K.meta, 'last_try_since', 'last_try_worker')
    if take_suspect(last) then return false end
  elseif making_way then
    return false
  end
  if holding ~= 'suspect' then take_suspect(suspect(SUSPECT_TRIES)) end
  return true
end

-- Warm workers -----------------------------------------------------------------------------------
-- A block is left for another worker if that one has lately had more of its start, and so has the KV.
local GAIN, PASSED, REMEMBERED = 64, 64, 32768
local WAIT_MS, IDLE_BULK_WAIT_MS, BULK_WAIT_MS = 30, 250, 5000
local others = {}
for _, name in ipairs(call('ZRANGEBYSCORE', K.workers, whole(now), '+inf')) do
  if name ~= worker then others[#others + 1] = name end
end

local function warm_tokens(name, starts)
  local scores = call('ZMSCORE', K.warm, unpack(write_list(starts, function(start) return warm_member(name, start) end)))
  for index = #starts, 1, -1 do
    if scores[index] then return tokens_of(starts[index]) end
  end
  return 0
end

local function warmer_worker(starts)
  if not (starts and starts.first[1]) then return end
  local own = warm_tokens(worker, starts.first)
  for _, other in ipairs(others) do
    if warm_tokens(other, starts.first) >= own + GAIN then return other end
  end
end

-- Whether a block goes on with a group that begins in one that was passed over.
local function goes_on(starts, passed)
  for index = starts and #starts.first or 0, 1, -1 do
    local start = starts.first[index]
    if passed[start] then return tokens_of(start) >= warm_tokens(worker, starts.first) + GAIN end
  end
end

local function get_warm(name)
  local starts, members = load_starts(name), {}
  if not starts then return end
  for _, start in ipairs(starts.all) do
    members[#members + 1] = whole(now)
    members[#members + 1] = warm_member(worker, start)
  end
  call('ZADD', K.warm, unpack(members))
  call('ZREMRANGEBYRANK', K.warm, '0', whole(-REMEMBERED - 1))
  call('PEXPIRE', K.warm, '3600000')
end

-- By how many blocks another worker has more than this one.
local function busier(other)
  return (call('ZSCORE', K.loads, other) or 0) - (call('ZSCORE', K.loads, worker) or 0) - #reply.blocks
end

-- A job's new rows are spread evenly, since their later steps will follow them.
local function is_for_less_busy(starts)
  if not (starts and starts.first[1]) or now - starts.sealed_ms >= WAIT_MS then return false end
  local own = warm_tokens(worker, starts.first)
  for _, other in ipairs(others) do
    if busier(other) < -1 and warm_tokens(other, starts.first) + GAIN > own then return true end
  end
end

-- With nothing else to take, it takes the first after all, unless its worker may be just coming.
-- Nobody waits for a bulk request, so that stays longer, above all while this worker has other work.
local function choose(lane, head, bulk)
  local starts, passed = load_starts(head), {}
  local other = warmer_worker(starts)
  if not (other or bulk and is_for_less_busy(starts)) then return head end
  local sealed_ms, name = starts.sealed_ms, next_in_lane(lane, head)
  while name and tonumber(name) - tonumber(head) <= PASSED do
    for _, start in ipairs(starts.all) do passed[start] = true end
    starts = load_starts(name)
    if not (warmer_worker(starts) or goes_on(starts, passed) or bulk and is_for_less_busy(starts)) then return name end
    name = next_in_lane(lane, name)
  end
  if not other then return end
  local has_work = holding ~= 'nothing' or reply.blocks[1]
  local wait_ms = not bulk and WAIT_MS or has_work and BULK_WAIT_MS or IDLE_BULK_WAIT_MS
  if now - sealed_ms >= wait_ms or not bulk and busier(other) > 1 then return head end
end

-- The claim --------------------------------------------------------------------------------------

-- Replies with the block, if it still had work, and whether it has left it for another worker.
local function take_next(priority, tenant)
  local lane, block = lane_of(priority, tenant), nil
  local name = next_in_lane(lane)
  if name and others[1] then
    name = choose(lane, name, priority == #SHARES)
    if not name then return nil, true end
    get_warm(name)
  end
  if name then
    call('ZREM', K.lanes, lane_member(lane, name))
    call('HDEL', K.starts, name)
    block = take(name)
    if block then call('ZINCRBY', SHARES[priority], whole(block.cost), tenant) end
  end
  if not next_in_lane(lane) then call('ZREM', SHARES[priority], tenant) end
  return block, false
end

local function next_tenant(priority, room)
  local barred = set_of(room.barred)
  for _, tenant in ipairs(call('ZRANGE', SHARES[priority], '0', whole(#room.barred))) do
    if not barred[tenant] then return tenant end
  end
end

-- Replies whether it has left a block for another worker.
local function take_ordinary(priority, room)
  local any_left = false
  for _ = 1, MOST do
    local tenant = next_tenant(priority, room)
    if not tenant or room.requests <= 0 or room.tokens <= 0 or bytes_left <= 0 then break end
    local block, left = take_next(priority, tenant)
    if left then any_left, room.barred[#room.barred + 1] = true, tenant end
    if block then room.requests, room.tokens = room.requests - #block.ids, room.tokens - block.tokens end
  end
  return any_left
end

-- A block for each tenant who has not filled this worker, and is not far ahead of the others.
local function take_spare(priority, room)
  local spare, heavy = room.spare_tokens, set_of(room.heavy)
  local least = spare > 0 and call('ZRANGE', SHARES[priority], '0', '0', 'WITHSCORES')[2]
  if not least then return end
  for _, tenant in ipairs(room.barred) do heavy[tenant] = true end
  for _, tenant in ipairs(call('ZRANGEBYSCORE', SHARES[priority], '-inf', whole(least + spare), 'LIMIT', '0', whole(MOST))) do
    local block = spare > 0 and bytes_left > 0 and not heavy[tenant] and take_next(priority, tenant)
    if block then spare = spare - block.cost end
  end
end

local meta = call('HMGET', K.meta, 'identity', 'flushed_at')
reply.flushed_ms = tonumber(meta[2] or 0)
if meta[1] ~= identity then return reply end
for priority, room in ipairs(rooms) do
  for _, charge in ipairs(room.charges) do call('ZADD', SHARES[priority], 'XX', 'INCR', whole(charge.amount), charge.name) end
end
local open = take_suspects()
for priority = 1, open and #rooms or 1 do
  take_spare(priority, rooms[priority])
  if take_ordinary(priority, rooms[priority]) then reply.ask_soon = true end
  if next_tenant(priority, rooms[priority]) then table.insert(reply.backlogged, priority) end
end
reply.suspects_wait = not open or call('ZCARD', K.suspects) > 0
if reply.blocks[1] then
  renew_lease(worker, lease_ms)
  call('ZINCRBY', K.loads, whole(#reply.blocks), worker)
  reply.models = call('HGETALL', K.models)
end
return reply
