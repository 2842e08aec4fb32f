/** Images switch their toolchain on in a profile or in ~/.bashrc, which a command's own shell never reads. */
import { VARIABLE_NAME } from '../../../core/inputs';
import type { Sandbox } from '../sandbox';
import { sh } from '../shell';
import { housekeep, type Caller } from './housekeep';

type Variables = Record<string, string>;

/** Those of one shell, not of the environment that it passes on. */
const OWN = /^(_|PWD|OLDPWD|SHLVL|PS\d|PROMPT_COMMAND|HIST\w+|BASHOPTS|SHELLOPTS|TRIALFLOW_\w+)$/;
const SYSTEM_DIR = /^(\/usr(\/local)?)?\/(s?bin|games)$/;

// Builtins, since the profile may change PATH and define aliases. An empty entry ends the list.
const LIST = `{ for name in $(builtin compgen -e); do builtin printf '%s=%s\\0' "$name" "\${!name-}"; done; builtin printf '\\0'; } >&7`;
// As a distribution's own profile does.
const RC =
  '[[ -e ~/.bash_profile || -e ~/.bash_login || -e ~/.profile ]] || . ~/.bashrc; set +e; unset HISTFILE IFS';

function variablesIn(list: string): Variables {
  return Object.fromEntries(
    list
      .split('\0')
      .map((entry) => [entry.slice(0, entry.indexOf('=')), entry.slice(entry.indexOf('=') + 1)]),
  );
}

/** /etc/profile often starts PATH anew. What the profile put in front goes first, then the image's own, in their order. */
function mergedPath(own = '', login = ''): string {
  const dirs = login.split(':');
  const system = dirs.findIndex((dir) => SYSTEM_DIR.test(dir));
  return [...new Set([...(system < 0 ? dirs : dirs.slice(0, system)), ...own.split(':'), ...dirs])]
    .filter(Boolean)
    .join(':');
}

/** What a login shell of `user` adds to a command's environment, or changes. Null if its start-up files never return. */
export async function loginEnvironment(
  sandbox: Sandbox,
  caller: Caller,
  user: string | undefined,
): Promise<Variables | null> {
  // Many a ~/.bashrc returns at once unless it is interactive. A few then start another shell instead.
  for (const flags of ['-lic', '-lc']) {
    const script = sh`cd -- ${sandbox.paths.workdir}; exec 7>&1 >/dev/null 2>&1; eval ${LIST}; bash ${flags} ${`${RC}; ${LIST}`}`;
    const { output } = await housekeep(sandbox, caller, `login ${flags}`, script, { user, ownPath: true });
    const [plain = '', login = '', rest] = output.split('\0\0');
    if (rest !== '') continue;
    const [before, after] = [variablesIn(plain), variablesIn(login)];
    after.PATH = mergedPath(before.PATH, after.PATH);
    return Object.fromEntries(
      Object.entries(after).filter(
        ([name, value]) => VARIABLE_NAME.test(name) && !OWN.test(name) && value !== before[name],
      ),
    );
  }
  return null;
}
