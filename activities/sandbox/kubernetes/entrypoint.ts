/** A pod runs as root, so that trialflow can. An ENTRYPOINT that is meant for another user then runs as root too. */
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { TrialError } from '../../../core/errors';
import type { Sandbox } from '../sandbox';

/** The kubelet makes the log just before the container. Left out are our folders, and what the runtime or a GPU's hook writes. */
const WRITTEN = `find / -xdev \\( -path '/.trialflow*' -o -path /logs -o -path /etc -o -path /run -o -path '/lib*' \\
  -o -path '/usr/lib*' -o -path /usr/bin -o -path /usr/share \\) -prune -o \\
  -cnewer /dev/termination-log -user root \\( ! -type d -o -empty \\) ! -path "$WORKDIR" -print 2>/dev/null |
  while IFS= read -r path; do [[ $(</proc/self/mountinfo) == *" $path "* ]] || { echo "$path" && break; }; done`;

/** Most only pass their arguments on. One that has written files has left them where the user cannot work with them. */
export async function assertWroteNothing(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
  const { output } = await sandbox.run({
    id: 'entrypoint-files',
    script: WRITTEN,
    env: { BASH_ENV: '', WORKDIR: sandbox.paths.workdir },
    cwd: '/',
    user: sandbox.admin,
    timeoutMs: HOUSEKEEPING_MS.bulk,
    signal,
  });
  if (output !== '')
    throw new TrialError(
      'task',
      `The kubernetes sandbox runs an ENTRYPOINT as root, whatever the image's USER, and this one wrote ${output.trim()}. ` +
        'Make the image root, let its ENTRYPOINT choose its user, and name the users in agent.user and verifier.user.',
    );
}
