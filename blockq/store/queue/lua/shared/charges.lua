-- What each tenant has in Redis, so that none can fill it and have the others refused.
--
-- `charges`: id -> a number of bytes and an account; and an account -> the sum of its charges.
-- An account is a tab, which no id has, its kind, and a tenant.
-- `charge_ends`: ids by the time when their charges end, or are looked at again.
local COMING, STORED = '\tc', '\ts'  -- unfinished requests, with a guess at their results; results
local RECHECK_MS = 60000
-- Anything smaller is charged this much or nothing, at odds that make the sum right.
local UNIT = 65536
-- A tenant may have four times what is still free: alone, four fifths. A megabyte is never too much.
local SHARE, LITTLE = 4, 1048576

local balances = {}
local function balance(account)
  balances[account] = balances[account] or tonumber(call('HGET', K.charges, account) or 0)
  return balances[account]
end
local function book(account, bytes)
  balances[account] = call('HINCRBY', K.charges, account, whole(bytes))
  if balances[account] <= 0 then call('HDEL', K.charges, account) end
end

-- Returns the account that it was in, if any.
local function discharge(id)
  local bytes, account = string.match(call('HGET', K.charges, id) or '', '^(%d+)(.*)$')
  if not bytes then return end
  book(account, -bytes)
  call('HDEL', K.charges, id)
  call('ZREM', K.charge_ends, id)
  return account
end

local function add_charge(id, account, bytes, lasting_ms)
  if bytes < UNIT and bytes <= tonumber(string.sub(redis.sha1hex(id), 1, 4), 16) then return end
  discharge(id)
  call('HSET', K.charges, id, whole(math.max(bytes, UNIT)) .. account)
  call('ZADD', K.charge_ends, whole(now_ms() + lasting_ms), id)
  book(account, math.max(bytes, UNIT))
end

local function charge_request(id, tenant, bytes) add_charge(id, COMING .. tenant, bytes, RECHECK_MS) end

-- In the place of its request's charge. One that was never sealed has no lane.
local function charge_result(id, ending, lane)
  local earlier = discharge(id)
  local tenant = lane and string.sub(lane, 2) or earlier and string.sub(earlier, 3)
  if not tenant then return end
  local bytes, pieces = 512, call('XLEN', OUT[id]) - 1
  for _, field in ipairs(ending.fields) do bytes = bytes + #field end
  add_charge(id, STORED .. tenant, pieces > 0 and 2 * bytes + 40 * pieces or bytes, ending.ttl_ms)
end

local function end_due_charges(now)
  for _, id in ipairs(call('ZRANGEBYSCORE', K.charge_ends, '-inf', whole(now), 'LIMIT', '0', '2000')) do
    if call('HEXISTS', K.records, id) == 1 or call('HEXISTS', K.arrivals, id) == 1 then
      call('ZADD', K.charge_ends, whole(now + RECHECK_MS), id)
    elseif not discharge(id) then
      call('ZREM', K.charge_ends, id)
    end
  end
end

local memory
local function is_over_share(tenant)
  local coming, stored = balance(COMING .. tenant), balance(STORED .. tenant)
  if coming + stored < LITTLE then return false end
  if not memory then
    local info = redis.pcall('INFO', 'memory')  -- which a user may not be allowed to run
    local function figure(name) return type(info) == 'string' and tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
    memory = {most = figure('maxmemory'), used = figure('used_memory') - figure('mem_not_counted_for_evict')}
  end
  if memory.used >= memory.most then return false end  -- it has no limit, or refuses everybody itself
  -- Its owner may have deleted a result, and nothing tells of that.
  return coming + math.min(stored, memory.used) > SHARE * (memory.most - memory.used - coming)
end

-- Whether `room` more requests, which may be fewer than none, leave a place for one of this tenant.
-- Past a large --max-backlog there is a hundredth more, for those who have little to do with it.
local function has_place(tenant, room, max_backlog)
  local spare = max_backlog / 100
  return room > 0 or (spare >= 100 and room + spare > 0 and balance(COMING .. tenant) < 1024 * spare)
end
