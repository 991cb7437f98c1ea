#!lua flags=allow-oom
-- Returns {whether this server process has had an append-only file, whether this user may read settings}.
-- ARGV: the server's run id, and "1" if it has that file now.
-- A server that started empty looks the same in its first rewrite as one that has no file yet. This tells them apart.
local had_file = redis.call('HGET', QUEUE, 'durable_run') == ARGV[1]
if ARGV[2] == '1' and not had_file then redis.call('HSET', QUEUE, 'durable_run', ARGV[1]) end

-- Asking first keeps a denial out of the ACL log. The question itself fails where CONFIG is renamed.
local is_known, is_allowed = pcall(redis.acl_check_cmd, 'CONFIG', 'GET', 'appendfsync')
return {had_file and 1 or 0, is_known and is_allowed and 1 or 0}
