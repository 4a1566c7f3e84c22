-- What some names stand for now, and the changes that inbox entries may predate.
local digests = {}
for index, name in ipairs(ARGV) do digests[index] = call('HGET', K.prompts, name) or '' end
return {digests, call('LRANGE', K.prompt_changes, '0', '-1')}
