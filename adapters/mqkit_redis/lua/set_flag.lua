-- Sets or clears a flag of a channel. Never creates the metadata hash of a deleted channel.
-- KEYS: metadata hash   ARGV: the flag's field, 1 to set it or 0 to clear it

if ARGV[2] == '0' then
  call('HDEL', KEYS[1], ARGV[1])
elseif call('EXISTS', KEYS[1]) == 1 then
  call('HSET', KEYS[1], ARGV[1], 1)
end
