local SWEPT = 16  -- jobs at a time, which is more than a call adds
write_even_when_full()
local now, stale, group = now_ms(), {}, job.tenant .. '\t' .. job.kind

local function part(name, id) return call('HGET', keys.records, (id or job.id) .. ':' .. name) end
local function save(name, value)
  if value ~= '' then call('HSET', keys.records, job.id .. ':' .. name, value) end
end
local function starting(key, start, most)
  return call('ZRANGEBYLEX', key, '(' .. start .. '\t', '(' .. start .. '\n', 'LIMIT', '0', whole(most))
end
local function id_in(member) return string.match(member, '[^\t]*$') end

-- A job is the last of its groups when it is made, and again when it ends.
local function rank_last()
  local earlier, rank = part('rank'), string.format('%017.0f', now_us())
  for _, each in ipairs({group, '\t' .. job.kind}) do
    if earlier then call('ZREM', keys.groups, each .. '\t' .. earlier .. '\t' .. job.id) end
    call('ZADD', keys.groups, '0', each .. '\t' .. rank .. '\t' .. job.id)
  end
  save('rank', rank)
end

-- Expired jobs, and the oldest of this one's tenant and kind if there are too many that have ended.
local function find_stale()
  stale = call('ZRANGEBYSCORE', keys.expiries, '-inf', whole(now), 'LIMIT', '0', whole(SWEPT))
  local extra = call('ZLEXCOUNT', keys.groups, '(' .. group .. '\t', '(' .. group .. '\n') - job.retention.most
  for _, member in ipairs(job.retention.most > 0 and extra > 0 and starting(keys.groups, group, math.min(extra, 1024)) or {}) do
    local id = id_in(member)
    if call('ZSCORE', keys.expiries, id) and (part('outcome', id) or tonumber(call('ZSCORE', keys.open, id)) < now) then
      stale[#stale + 1] = id
    end
  end
end

for _, fence in ipairs(fences) do
  if call('GET', fence.key) ~= fence.holder then return {verdict = 'refused'} end
end

local exists = part('heading')
if not exists then
  if not (is_new or job.attached) then return {verdict = 'refused'} end
  local name = job.name .. '\t' .. job.tenant
  local rival = starting(keys.names, name, 1)[1]
  local replaces = rival and is_new and string.sub(part('place', id_in(rival)), 1, 1) == '+'
  if rival and is_new and not replaces then return {verdict = 'taken', rival = id_in(rival)} end
  save('heading', job.heading)
  save('created', whole(now))
  save('seen', whole(now))
  -- All that remove_jobs.lua needs, after a sign that tells whether the job is attached.
  save('place', (job.attached and '+' or '-') .. job.kind .. '\t' .. name)
  rank_last()
  call('ZADD', keys.open, '+inf', job.id)
  if replaces then call('ZREM', keys.names, rival) end
  if replaces or not rival then call('ZADD', keys.names, '0', name .. '\t' .. job.id) end
  find_stale()
  if replaces then stale[#stale + 1] = id_in(rival) end
elseif part('outcome') then
  return {verdict = 'refused'}
end

-- A repeated `add` must not undo what a runner has reported since.
if not (exists and is_new) then
  save('seen', whole(now))
  save('progress', progress)
  save('provenance', provenance)
  save('outcome', outcome)
end
if outcome ~= '' then
  call('ZREM', keys.open, job.id)
  call('HDEL', keys.records, job.id .. ':requests')
  if exists then rank_last() end
elseif job.attached then
  call('ZADD', keys.open, whole(now + job.silent_ms), job.id)
end
if job.retention.seconds > 0 and (job.attached or outcome ~= '') then
  call('ZADD', keys.expiries, whole(now + 1000 * job.retention.seconds), job.id)
end
local controls = write_list({'paused', 'cancelled', 'priority', 'deadline'}, function(name) return part(name) or '' end)
return {verdict = exists and 'updated' or 'made', controls = controls, stale = stale}
