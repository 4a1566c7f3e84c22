if call('EXISTS', job.ledger) == 1 then return '' end
local used = call('HMGET', job.usage, 'stored:' .. tenant, 'jobs:' .. tenant, 'quota')
if tonumber(used[1] or 0) + size > tonumber(used[3] or default_quota) then return 'quota' end
if tonumber(used[2] or 0) >= most_jobs then return 'jobs' end
call('HSET', job.ledger, 'format', format, 'tenant', tenant, 'content', content)
call('HSET', job.ledger, 'stored', whole(size), 'longest', whole(longest))
call('HINCRBY', job.usage, 'stored:' .. tenant, whole(size))
call('HINCRBY', job.usage, 'jobs:' .. tenant, 1)
call('ZADD', job.pending, whole(now_ms() + ms), job.id)
return ''
