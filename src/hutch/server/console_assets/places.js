// The host's pages and a Computer's tabs, each by its name in the address, in the order in which they are offered.

import { filesTab } from "./views/files/tab.js";
import { imagesPage } from "./views/host/images.js";
import { projectsPage } from "./views/host/projects.js";
import { secretsPage } from "./views/host/secrets.js";
import { snapshotsPage } from "./views/host/snapshots.js";
import { volumesPage } from "./views/host/volumes.js";
import { networkTab } from "./views/network.js";
import { overview } from "./views/overview.js";
import { previewsTab } from "./views/previews.js";
import { processesTab } from "./views/processes.js";
import { snapshotsTab } from "./views/snapshots.js";
import { terminalTab } from "./views/terminal.js";
import { timelineTab } from "./views/timeline/tab.js";

/**
 * `make({query, refresh, signal})` gives `{node, update?}`. `update` gets the list of Computers at each poll.
 * A page with an `access` is offered only to a token that `may` do that.
 */
export const PAGES = {
  computers: { label: "All Computers", picture: "grid", make: overview },
  projects: { label: "Projects", picture: "boxes", make: projectsPage },
  images: { label: "Images", picture: "layers", make: imagesPage },
  snapshots: { label: "All snapshots", picture: "camera", make: snapshotsPage },
  volumes: { label: "Volumes", picture: "volume", access: "unlimited", make: volumesPage },
  secrets: { label: "Secrets", picture: "key", access: "unlimited", make: secretsPage },
};

/**
 * `make({computer, info, refresh, query, onQuery, signal})` gives its nodes. A tab is made again when the query
 * changes, unless it has handed `onQuery` a function for that.
 */
export const TABS = {
  timeline: { label: "Timeline", picture: "timeline", make: timelineTab },
  terminal: { label: "Terminal", picture: "terminal", make: terminalTab },
  files: { label: "Files", picture: "folder", make: filesTab },
  processes: { label: "Processes", picture: "pulse", make: processesTab },
  previews: { label: "Previews", picture: "globe", make: previewsTab },
  snapshots: { label: "Snapshots", picture: "camera", make: snapshotsTab },
  network: { label: "Network", picture: "network", make: networkTab },
};
