-- Returns whether a group has its retry keys, and whether it has its stream of crash records.
-- KEYS: metadata, stream, trials, the keys that retries need   ARGV: the definition, group

require_group(KEYS[2], ARGV[5])
local retry = 1
for i = 4, #KEYS do retry = math.min(retry, call('EXISTS', KEYS[i])) end
return {retry, call('EXISTS', KEYS[3])}
