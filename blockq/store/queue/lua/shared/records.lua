-- The layout of each stored value. No other file, in Lua or in Python, takes one apart.

-- A priority is 1 (interactive), 2 or 3. A lane is that digit and then a tenant.
local INBOX = {K['in:interactive'], K['in'], K['in:bulk']}
local SHARES = {K['shares:interactive'], K['shares:normal'], K['shares:bulk']}
local GROUP, RESULT = 'aggregators', '1000-0'

local function lane_of(priority, tenant) return whole(priority) .. tenant end
local function tenant_of(lane) return string.sub(lane, 2) end
local function split_lane(lane) return tonumber(string.sub(lane, 1, 1)), tenant_of(lane) end

-- `lanes`: a member for each waiting block. Names rise with time, so a lane is in order.
local function lane_member(lane, name) return lane .. '\t' .. name end
local function next_in_lane(lane, after)
  local first, last = '(' .. lane_member(lane, after or ''), '(' .. lane .. '\n'
  local member = call('ZRANGEBYLEX', K.lanes, first, last, 'LIMIT', '0', '1')[1]
  return member and string.sub(member, #lane + 2)
end

-- `holders`: a claim is its worker's name, a slash, and a number.
local function worker_of(claim) return string.match(claim, '^(.*)/') end

-- `offers`: what each worker serves, as JSON, after the time since when it has.
local function save_offer(worker, since_us, offer) call('HSET', K.offers, worker, whole(since_us) .. ' ' .. offer) end
local function load_offer(worker)
  local since_us, offer = string.match(call('HGET', K.offers, worker) or '', '^(%d+) (.*)$')
  return offer and {since_us = tonumber(since_us), offer = offer}
end

-- `models`: the first of a partition's offers, with the rest of them as its field `others`.
local function save_model(offers)
  local others = offers[2] and ',"others":[' .. table.concat(offers, ',', 2) .. ']' or ''
  call('HSET', K.models, PARTITION, string.sub(offers[1], 1, -2) .. others .. '}')
end

-- `arrivals`: a request that the SDK has sent and no aggregator has sealed.
local function save_arrival(id, fingerprint, priority, entry)
  call('HSET', K.arrivals, id, fingerprint .. ' ' .. whole(priority) .. ' ' .. entry)
end
local function load_arrival(id)
  local text = call('HGET', K.arrivals, id)
  if not text then return end
  local fingerprint, priority, entry = string.match(text, '^(%S+) (%d) (%S+)$')
  return {fingerprint = fingerprint, priority = tonumber(priority), entry = entry}
end
local function has_arrived_at(id, place)
  local ending = ' ' .. whole(place.priority) .. ' ' .. place.entry
  return string.sub(call('HGET', K.arrivals, id) or '', -#ending) == ending
end

-- `callers`: those who wait for an unfinished request, if every one of them may yet give up.
local function save_callers(id, callers)
  local words = {}
  for caller in pairs(callers) do words[#words + 1] = caller end
  call('HSET', K.callers, id, table.concat(words, ' '))
end
local function load_callers(id)
  local text, callers = call('HGET', K.callers, id), {}
  for caller in string.gmatch(text or '', '%S+') do callers[caller] = true end
  return text and callers
end

-- `records`: a sealed request. Its `prefix` is the digest of its named prompt, or empty.
-- All partitions share the hash, so a block has `@` and its partition after it, unless that is empty.
local function qualified(block) return PARTITION == '' and block or block .. '@' .. PARTITION end
local function write_record(fingerprint, block, prefix, lane)
  return fingerprint .. ' ' .. qualified(block) .. ' ' .. (prefix == '' and '-' or prefix) .. ' ' .. lane
end
local ended_records = {}  -- by id. They are deleted when the script ends
local parsed_records = {}  -- a block's are alike, so each is taken apart once. None may be changed
-- Returns the request's fingerprint too.
local function load_record(id)
  local text = not ended_records[id] and call('HGET', K.records, id)
  if not text then return end
  local space = string.find(text, ' ', 1, true)
  local rest = string.sub(text, space + 1)
  if not parsed_records[rest] then
    local block, partition, prefix, lane = string.match(rest, '^([^ @]+)@?(%S*) (%S+) (.*)$')
    parsed_records[rest] = {block = block, partition = partition, prefix = prefix == '-' and '' or prefix, lane = lane}
  end
  return parsed_records[rest], string.sub(text, 1, space - 1)
end

-- `model_requests`: how many records each partition has. The default one has the rest.
local function add_sealed(amount)
  if PARTITION ~= DEFAULT and call('HINCRBY', K.model_requests, PARTITION, whole(amount)) == 0 then
    call('HDEL', K.model_requests, PARTITION)
  end
end
local function own_sealed()
  if PARTITION ~= DEFAULT then return tonumber(call('HGET', K.model_requests, PARTITION) or 0) end
  local sealed = call('HLEN', K.records)
  for _, others in ipairs(call('HVALS', K.model_requests)) do sealed = sealed - others end
  return sealed
end

-- `blocks`: `tries` counts the workers that died holding it, and `size` is the --block-size.
local function save_block(name, block)
  local head = {whole(block.tries), whole(block.size), whole(block.tokens), whole(block.cost), block.lane}
  call('HSET', K.blocks, name, table.concat(head, ' ') .. '\n' .. table.concat(block.ids, '\n'))
end
-- With only those of its requests that are unfinished, which may be none.
local function load_block(name)
  local text = call('HGET', K.blocks, name)
  if not text then return end
  local tries, size, tokens, cost, lane, rest = string.match(text, '^(%d+) (%d+) (%d+) (%d+) ([^\n]*)(.*)$')
  local ids, all = {}, 0
  for id in string.gmatch(rest, '[^\n]+') do
    all = all + 1
    local record = load_record(id)
    if record and record.block == name and record.partition == PARTITION then ids[#ids + 1] = id end
  end
  local left = #ids / all
  return {tries = tonumber(tries), size = tonumber(size), tokens = tokens * left, cost = cost * left, lane = lane, ids = ids}
end
local function lane_of_block(name) return string.match(call('HGET', K.blocks, name) or '', '^%d+ %d+ %d+ %d+ ([^\n]*)') end

-- `starts`: how a waiting block's first and last prompts begin. A start is `<tokens>:<hash>`.
local function save_starts(name, first, last)
  if first ~= '' or last ~= '' then call('HSET', K.starts, name, whole(now_ms()) .. '|' .. first .. '|' .. last) end
end
local function load_starts(name)
  local sealed_ms, first, last = string.match(call('HGET', K.starts, name) or '', '^(%d+)|(.*)|(.*)$')
  if not sealed_ms then return end
  local starts = {sealed_ms = tonumber(sealed_ms), first = {}, all = {}}
  for start in string.gmatch(first, '%S+') do table.insert(starts.first, start) end
  for start in string.gmatch(first .. ' ' .. last, '%S+') do table.insert(starts.all, start) end
  return starts
end
local function tokens_of(start) return tonumber(string.match(start, '^%d+')) end

-- `warm`: a member for each start that a worker has been given, scored by when.
local function warm_member(worker, start) return start .. ' ' .. worker end

-- `counted`: a worker's totals, as of its last heartbeat.
local function save_counted(worker, totals)
  call('HSET', K.counted, worker, table.concat(write_list(totals, function(total) return total.name .. '=' .. whole(total.amount) end), ' '))
end
local function load_counted(worker)
  local totals = {}
  for name, amount in string.gmatch(call('HGET', K.counted, worker) or '', '(%S+)=(%d+)') do totals[name] = tonumber(amount) end
  return totals
end

-- `prompt_changes`: a name stood for `digest` in the entries up to `ends`, one for each inbox.
local function write_change(change) return table.concat(change.ends, ' ') .. ' ' .. change.digest .. ' ' .. change.name end
local function read_change(text)
  local first, second, third, digest, name = string.match(text, '^(%S+) (%S+) (%S+) (%S+) (.*)$')
  return {ends = {first, second, third}, digest = digest, name = name}
end

-- `recent`: a block that was sealed lately, with the length of each prompt.
local function write_recent(block, lengths) return whole(block.size) .. ' ' .. table.concat(lengths, ',') .. ' ' .. block.lane end
local function read_recent(text)
  local size, joined, lane = string.match(text, '^(%d+) (%S+) (.*)$')
  local recent = {size = tonumber(size), lengths = {}}
  recent.priority, recent.tenant = split_lane(lane)
  for length in string.gmatch(joined, '%d+') do recent.lengths[#recent.lengths + 1] = tonumber(length) end
  return recent
end
